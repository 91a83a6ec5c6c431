"""Does a stored tensor fit a format? The rules for a scan, a recording and a tensor's history."""
