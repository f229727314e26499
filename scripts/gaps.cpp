// Decodes sequences in slots with gaps between them, and compares their logits with those of each one alone.
//
//     gaps MODEL [CACHE_TYPE [flash]]
//
// It prints a JSON object. scripts/check_patches.py compiles and runs it.

#include "llama.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

// What one slot does in a step. Tokens are taken back as those of a rejected draft are.
struct Part {
    int slot, tokens, taken_back;
};
using Step = std::vector<Part>;
using Logits = std::vector<float>;

static const int N_SLOTS = 8, DRAFT = 2;
static int n_passes = 0;

// Each of these can take one pass. The same shape comes twice with other slots, so that a reused graph would show.
static const std::vector<std::pair<std::vector<int>, int>> EVEN_STEPS = {
    {{0, 2}, 1}, {{0, 2}, 1}, {{1, 7}, 1}, {{0, 1, 3}, 1}, {{0, 2, 3}, 1}, {{1, 4, 7}, 3},
    {{0, 1, 3, 6, 7}, 1}, {{0, 2, 3, 5, 6}, 4}, {{2, 6}, 16}, {{0, 1, 2, 4, 5, 6, 7}, 1},
};

// A prompt for every slot, the even steps, and then steps as the server makes them: streams first, prompts after.
static std::vector<Step> script(int n_random_steps) {
    std::vector<Step> steps;
    for (int slot = 0; slot < N_SLOTS; ++slot) {
        steps.push_back({{slot * 5 % N_SLOTS, 9 + 7 * (slot * 3 % N_SLOTS), 0}});
    }
    for (const auto & [slots, tokens] : EVEN_STEPS) {
        steps.emplace_back();
        for (int slot : slots) {
            steps.back().push_back({slot, tokens, 0});
        }
    }
    std::mt19937 chance(1);
    for (int i = 0; i < n_random_steps; ++i) {
        Step streams, prompts;
        for (int slot = 0; slot < N_SLOTS; ++slot) {
            const int kind = chance() % 6, tokens = kind == 2 ? 1 + chance() % (1 + DRAFT) : 1 + DRAFT;
            if (kind < 3) {
                streams.push_back({slot, tokens, int(chance() % tokens)});
            } else if (kind == 3) {
                prompts.insert(chance() % 4 ? prompts.end() : prompts.begin(), {slot, 4 + int(chance() % 5), 0});
            }
        }
        streams.insert(streams.end(), prompts.begin(), prompts.end());
        steps.push_back(streams);
    }
    return steps;
}

// Gives the logits of every token, by slot. With `only`, that slot has the context to itself, as its slot 0.
static std::vector<Logits> run(llama_context * context, int only = -1) {
    const llama_model * model = llama_get_model(context);
    const llama_memory_t memory = llama_get_memory(context);
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    const bool has_state = llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
    std::vector<Logits> found(N_SLOTS);
    std::vector<int> positions(N_SLOTS);
    llama_batch batch = llama_batch_init(512, 0, 1);
    llama_memory_clear(memory, true);

    int number = 0, passes_before = 0, even_passes = 0;
    // A state that is taken back goes wrong only in rare orders of its cells.
    for (Step step : script(llama_n_rs_seq(context) ? 300 : 20)) {
        auto is_others = [&](const Part & part) { return only >= 0 && part.slot != only; };
        step.erase(std::remove_if(step.begin(), step.end(), is_others), step.end());
        std::vector<int> owners;
        for (const Part & part : step) {
            for (int i = 0; i < part.tokens; ++i) {
                const int at = owners.size();
                batch.pos[at] = positions[part.slot]++;
                batch.token[at] = std::mt19937((number * N_SLOTS + part.slot) * 512 + i)() % n_vocab;
                batch.n_seq_id[at] = 1;
                batch.seq_id[at][0] = only < 0 ? part.slot : 0;
                batch.logits[at] = i == part.tokens - 1 || part.tokens <= 1 + DRAFT;
                owners.push_back(part.slot);
            }
        }
        batch.n_tokens = owners.size();
        if (batch.n_tokens && llama_decode(context, batch)) {
            exit(1);
        }
        for (int at = 0; at < batch.n_tokens; ++at) {
            if (const float * logits = batch.logits[at] ? llama_get_logits_ith(context, at) : nullptr) {
                found[owners[at]].insert(found[owners[at]].end(), logits, logits + n_vocab);
            }
        }
        for (const Part & part : step) {
            if (part.taken_back && (!has_state || llama_n_rs_seq(context))) {
                positions[part.slot] -= part.taken_back;
                if (!llama_memory_seq_rm(memory, only < 0 ? part.slot : 0, positions[part.slot], -1)) {
                    fprintf(stderr, "step %d of slot %d could not be taken back\n", number, part.slot);
                    exit(1);
                }
            }
        }
        ++number;
        passes_before = number == N_SLOTS ? n_passes : passes_before;
        even_passes = number == N_SLOTS + (int) EVEN_STEPS.size() ? n_passes - passes_before : even_passes;
    }
    n_passes = even_passes;
    llama_batch_free(batch);
    return found;
}

int main(int argc, char ** argv) {
    setenv("LLAMA_BATCH_DEBUG", "1", 1);
    llama_log_set([](ggml_log_level, const char * line, void *) { n_passes += !!strstr(line, "added ubatch"); }, nullptr);
    ggml_backend_load_all();
    llama_context_params params = llama_context_default_params();
    params.n_seq_max = N_SLOTS;
    params.n_rs_seq = DRAFT;
    params.n_ctx = N_SLOTS * 1024;
    params.kv_unified = false;
    params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = argc > 3 ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        if (argc > 2 && !strcmp(argv[2], ggml_type_name(type))) {
            params.type_k = params.type_v = type;
        }
    }
    llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    llama_context * context = model ? llama_init_from_model(model, params) : nullptr;
    if (!context) {
        return 1;
    }
    if (!llama_get_memory(context) || llama_model_has_encoder(model)) {
        puts("{\"has_cache\": false}");
        return 0;
    }
    const std::vector<Logits> together = run(context);
    const int passes = n_passes;

    double worst = 0; // the largest difference, over the largest logit
    for (int slot = 0; slot < N_SLOTS; ++slot) {
        const Logits alone = run(context, slot)[slot];
        double difference = 0, largest = 1e-30;
        for (size_t i = 0; i < alone.size(); ++i) {
            const double a = alone[i], b = together[slot][i];
            if (a != b) {
                difference = std::isfinite(a - b) ? std::max(difference, std::abs(a - b)) : 1e30;
            }
            largest = std::isfinite(a) ? std::max(largest, std::abs(a)) : largest;
        }
        worst = std::max(worst, difference / largest);
    }
    printf("{\"has_cache\": true, \"difference\": %g, \"passes\": %d, \"steps\": %zu}\n", worst, passes, EVEN_STEPS.size());
}
