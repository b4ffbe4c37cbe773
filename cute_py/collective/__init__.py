"""What a warp-specialised kernel is made of on every target: warp roles, a mainloop, an epilogue and a scheduler."""
