// Runs a model through llama.cpp's library, for python/tests/test_llama.py.
//
//   run_model MODEL OUT [NAME=VALUE...] < TOKENS
//
// The tokens are divided among the sequences. Each sequence's first `prompt` tokens are one batch,
// and the rest come one at a time. OUT gets each token's logits or embedding as f32, step by step.
// With `quantize`, OUT gets the model in that file type.

#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "llama-cpp.h"

namespace {

class Options {
 public:
  Options(char** first, char** last) {
    for (const std::string& word : std::vector<std::string>(first, last))
      values_[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }

  const char* text(const std::string& name) const {
    return values_.contains(name) ? values_.at(name).c_str() : nullptr;
  }

  template <class T>
  T number(const std::string& name, T usual) const {
    return values_.contains(name) ? static_cast<T>(std::stoi(values_.at(name))) : usual;
  }

 private:
  std::map<std::string, std::string> values_;
};

llama_context_params context_params(const Options& options) {
  llama_context_params params = llama_context_default_params();
  params.n_seq_max = options.number("sequences", 1U);
  params.n_ctx = 512 * params.n_seq_max;
  params.n_threads = params.n_threads_batch = options.number("threads", 2);
  params.n_ubatch = options.number("chunk", params.n_ubatch);
  params.kv_unified = options.number("unified", false);
  params.embeddings = options.number("embeddings", false);
  params.pooling_type = LLAMA_POOLING_TYPE_NONE;
  params.flash_attn_type = options.number("flash", params.flash_attn_type);
  params.type_k = options.number("key_type", params.type_k);
  params.type_v = options.number("value_type", params.type_v);
  return params;
}

/// Saves the cache, clears it and restores it.
bool restore_state(llama_context* context) {
  std::vector<std::uint8_t> state(llama_state_get_size(context));
  state.resize(llama_state_get_data(context, state.data(), state.size()));
  llama_memory_clear(llama_get_memory(context), true);
  return llama_state_set_data(context, state.data(), state.size()) == state.size();
}

bool run(llama_context* context, const Options& options, std::ofstream out) {
  const std::vector<llama_token> tokens(std::istream_iterator<llama_token>(std::cin), {});
  const int sequences = options.number("sequences", 1);
  const int length = static_cast<int>(tokens.size()) / sequences;
  const int shift = options.number("shift", 0);  // The tokens to forget after the prompt.
  const bool embeds = options.number("embeddings", false);
  const llama_model* const model = llama_get_model(context);
  const int width =
      embeds ? llama_model_n_embd(model) : llama_vocab_n_tokens(llama_model_get_vocab(model));
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  const auto set_output =
      embeds ? llama_batch_ext_set_output_embd : llama_batch_ext_set_output_logits;
  for (int begin = 0, end = options.number("prompt", length); begin < length; begin = end++) {
    llama_batch_ext_clear(batch.get());
    for (int sequence = 0; sequence < sequences; ++sequence) {
      for (int position = begin; position < end; ++position) {
        const int i =
            llama_batch_ext_add_token(batch.get(), sequence, tokens[sequence * length + position]);
        const llama_pos own = begin > 0 ? position - shift : position;
        const llama_pos on_each_axis[] = {own, own, own, 0};
        llama_batch_ext_set_pos(batch.get(), i, on_each_axis);
        set_output(batch.get(), i, true);
      }
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) return false;
    for (int i = 0; i < sequences * (end - begin); ++i) {
      const float* const row =
          embeds ? llama_get_embeddings_ith(context, i) : llama_get_logits_ith(context, i);
      out.write(reinterpret_cast<const char*>(row), width * std::streamsize{sizeof(float)});
    }
    if (begin == 0 && options.number("restore", false) && !restore_state(context)) return false;
    if (begin == 0 && shift > 0) {
      llama_memory_seq_rm(llama_get_memory(context), 0, 0, shift);
      llama_memory_seq_add(llama_get_memory(context), 0, shift, -1, -shift);
    }
  }
  return true;
}

}  // namespace

int main(int count, char** words) {
  const Options options(words + 3, words + count);
  ggml_backend_load_all_from_path(TILEWRIGHT_LLAMA_LIBRARIES);
  llama_backend_init();
  if (options.text("quantize") != nullptr) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = options.number("quantize", params.ftype);
    params.allow_requantize = true;
    return static_cast<int>(llama_model_quantize(words[1], words[2], &params));
  }
  llama_model_params params = llama_model_default_params();
  params.n_gpu_layers = options.number("layers", params.n_gpu_layers);
  params.split_mode = options.number("split", params.split_mode);
  const llama_model_ptr model(llama_model_load_from_file(words[1], params));
  if (!model) return 1;
  const llama_context_ptr context(llama_init_from_model(model.get(), context_params(options)));
  if (!context) return 1;
  if (const char* const path = options.text("lora")) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model.get(), path);
    float scale = 1;
    if (adapter == nullptr || llama_set_adapters_lora(context.get(), &adapter, 1, &scale) != 0)
      return 1;
  }
  return run(context.get(), options, std::ofstream(words[2], std::ios::binary)) ? 0 : 1;
}
