"""What leaves the program: files, text for people, and progress bars. Import from each module."""
