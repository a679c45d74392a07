"""What is known of operators without running them: signatures, traits and the geometry of sizes."""
