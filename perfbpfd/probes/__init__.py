"""What the user wrote: the configuration, and the language of sources, measures and decoders that it is in."""
