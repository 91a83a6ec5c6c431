"""The stability suite: is a model sound even in fp32?"""
