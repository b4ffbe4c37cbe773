"""Derivatives of functions of scalars, made from their traces."""
