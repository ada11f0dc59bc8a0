"""What a back end is built from: a program, its weights and its options."""
