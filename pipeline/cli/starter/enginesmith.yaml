# Build this with: enginesmith build enginesmith.yaml -o out
model:
  factory: model.py:build          # returns the nn.Module; paths count from this file's folder
  args: {width: 32}                # keyword arguments for the factory
  # weights: weights.safetensors   # loaded strictly; without it, the weights are whatever the factory made
  sample: model.py:sample          # sample(batch_size, **axes) returns the model's keyword inputs
  # inputs: []                     # all else that the code reads; with it, an unchanged model is not loaded again
components: [encoder, head]        # one engine for each; leave this out for one engine of the whole model
axes:
  seq_len: {min: 1, opt: 16, max: 64}
batch_size: 1
precision: fp32                    # or fp16, bf16, or per component: {default: fp16, head: fp32}
backend: auto
