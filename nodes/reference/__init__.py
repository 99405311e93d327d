"""TFDSR Reference Model."""
