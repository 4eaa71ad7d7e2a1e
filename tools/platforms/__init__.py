"""Run FlashStream's Windows build under Wine, and its ARM64 build under QEMU, on x86-64 Debian.

They show that it is correct there, and say nothing about its speed.
"""
