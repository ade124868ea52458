"""ComfyUI's plain data, such as graphs and LATENTs, as the job's. Nothing here imports ComfyUI."""
