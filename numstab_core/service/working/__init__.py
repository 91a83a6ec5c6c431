"""The work behind each request. It is done in a worker process, and only `models` and `gradients` load torch."""
