"""What a browser tab holds, and how its address says so."""
