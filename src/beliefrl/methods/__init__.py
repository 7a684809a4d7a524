"""Published methods: their settings, assembly and presets."""
