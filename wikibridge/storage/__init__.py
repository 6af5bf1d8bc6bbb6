"""What is kept on disk: atomic files, locks, and SQLite databases with numbered migrations."""
