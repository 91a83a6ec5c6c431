"""What one server shares among its tabs: worker processes, jobs, uploads and kept answers."""
