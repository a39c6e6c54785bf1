"""GGUF exports, by llama.cpp's converter and quantizer."""
