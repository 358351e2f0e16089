"""From lumps to what a plant needs: sizes, shares and pick points. No torch."""
