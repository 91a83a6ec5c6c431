"""Text as users keep it: files of prompts, their columns, conversations and chat templates."""
