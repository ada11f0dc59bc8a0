"""lanec"""
