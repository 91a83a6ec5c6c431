"""Records a training run as it goes."""
