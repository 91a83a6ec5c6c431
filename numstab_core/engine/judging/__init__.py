"""What the judge measures and concludes."""
