"""Continue a batch of prompts, then answer a question."""

from hotshoe import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(temperature=0, max_tokens=24)

for result in llm.generate(["The capital of France is", "Water boils at"], params):
    print(f"{result.prompt}{result.outputs[0].text}")

(reply,) = llm.chat([{"role": "user", "content": "What is the largest ocean?"}], params)
print(reply.outputs[0].text)
