"""Speech to text and text to speech, each in a process that never loads llama.cpp."""
