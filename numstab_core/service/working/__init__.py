"""The work behind each request, which a worker process does. `handlers` imports what needs torch only on demand."""
