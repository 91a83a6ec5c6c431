"""How a candidate's output came out."""
