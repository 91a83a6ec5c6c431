"""Where do two models part, on the same inputs?"""
