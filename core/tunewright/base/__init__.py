"""What every layer needs: errors, episodes, options, settings, files, seeds and the terminal."""
