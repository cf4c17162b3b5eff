"""The morphology engine behind `maxmorph.ndimage`."""
