"""The kinds of cue. Each has signs that can be read without the model, and a swap that moves it between samples."""
