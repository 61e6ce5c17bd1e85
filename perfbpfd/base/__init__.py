"""What every layer needs: errors, text, quantities, the loop and the clock."""
