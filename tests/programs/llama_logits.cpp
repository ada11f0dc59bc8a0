// For sweep_gguf.py. Each line of input is a task (`logits`, `embed` or `rank`), a GGUF file and then token ids. The
// answer is a line of llama.cpp's logits after the last, or its pooled result, or empty if it does not take the file.
#include <sys/time.h>

#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

static void print_logits(llama_model *model, std::vector<llama_token> &tokens, const std::string &task) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = 256;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.embeddings = task != "logits";
  if (task == "rank") params.pooling_type = LLAMA_POOLING_TYPE_RANK;
  llama_context *context = llama_init_from_model(model, params);
  if (!context) return;
  if (llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())) == 0) {
    const float *values = params.embeddings ? llama_get_embeddings_seq(context, 0) : llama_get_logits_ith(context, -1);
    const int count = task == "logits" ? llama_vocab_n_tokens(llama_model_get_vocab(model))
                      : task == "rank" ? 1
                                       : llama_model_n_embd_out(model);
    for (int i = 0; values && i < count; i++) printf("%.9g ", values[i]);
  }
  llama_free(context);
}

int main() {
  llama_backend_init();
  for (std::string line, task, path; std::getline(std::cin, line);) {
    const itimerval limit = {{0, 0}, {2, 0}};  // of CPU time: some files send it into an endless loop
    setitimer(ITIMER_VIRTUAL, &limit, nullptr);
    std::istringstream words(line);
    words >> task >> path;
    std::vector<llama_token> tokens;
    for (llama_token token; words >> token;) tokens.push_back(token);
    if (llama_model *model = llama_model_load_from_file(path.c_str(), llama_model_default_params())) {
      print_logits(model, tokens, task);
      llama_model_free(model);
    }
    printf("\n");
    fflush(stdout);
  }
}
