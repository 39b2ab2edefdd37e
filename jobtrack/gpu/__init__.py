"""Who holds a GPU, and whether its memory came back."""
