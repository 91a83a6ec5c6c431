"""What a browser session holds, and what it may open."""
