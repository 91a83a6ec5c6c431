"""Every finding and verdict: when it fires, how severe it is, what it says, and why its threshold is what it is."""
