"""What every layer uses: errors, progress, phrases, settings, saving and optional libraries."""
