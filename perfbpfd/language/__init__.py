"""What expressions are made of: their syntax, C types, values and printers. Nothing here touches the kernel."""
