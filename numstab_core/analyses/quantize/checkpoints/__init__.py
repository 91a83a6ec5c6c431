"""What each format does to an opened checkpoint's model, tensor by tensor and as a whole."""
