"""One file for each way in which a tool stores quantised weights."""
