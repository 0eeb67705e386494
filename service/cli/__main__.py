"""`python -m service.cli`: how the launcher starts its children with its own interpreter."""

from service.cli import main

if __name__ == "__main__":
    main(prog_name="dimprobe")
