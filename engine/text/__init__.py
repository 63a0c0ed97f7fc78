"""The text front end: it turns prompts into token ids for the step loop, and the loop's tokens into text."""
