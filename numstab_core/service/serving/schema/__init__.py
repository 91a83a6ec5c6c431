"""The form in which answers are kept on disk, apart from the classes that hold them in memory."""
