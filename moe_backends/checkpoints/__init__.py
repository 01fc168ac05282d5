"""Reading MoE configs and weights from model folders and Hugging Face hub repositories."""
