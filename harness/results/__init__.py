"""Result files: writing, reading, comparing and showing them. Nothing here imports torch."""
