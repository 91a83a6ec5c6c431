"""What the pages share: the shell, session state, background jobs and forms."""
