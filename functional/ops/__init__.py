"""Operators: one device-independent signature each, and a plain reference that reads like its formula."""
