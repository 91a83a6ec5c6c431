"""The forms, each with the job that it starts."""
