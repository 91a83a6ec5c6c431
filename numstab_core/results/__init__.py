"""Run, its findings and verdicts, and the ways it is stored and exported."""
