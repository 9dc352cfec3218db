#include "report.h"

#include "source_lines.h"

namespace AscendSim {
namespace {

using Chains = std::map<const void*, CallChain>;

std::set<const void*> SitesOf(const std::vector<Finding>& findings) {
  std::set<const void*> sites;
  for (const Finding& finding : findings) sites.insert({finding.origin.site, finding.other.site});
  sites.erase(nullptr);
  return sites;
}

// Blocks beyond the chip's cores run on the same cores again.
std::string CoreOf(const Run& run, const Origin& origin) {
  const uint32_t index = origin.block % run.resident_blocks;
  if (origin.slot == 0) return Format("cube %u", index);
  return Format("vector %u", run.VectorsInBlock() * index + origin.slot - 1);
}

std::string TextOf(const SourceLine& line) { return line.file + ":" + std::to_string(line.line); }

std::string TextOf(const Run& run, const Origin& origin, const Chains& chains) {
  return Format("%s on %s, pipe %s, at ", origin.instruction, CoreOf(run, origin).c_str(),
                NameOf(origin.pipe)) +
         TextOf(chains.at(origin.site).Authors());
}

std::string TextOf(const Run& run, const Finding& finding, const Chains& chains) {
  std::string text = finding.kind + std::string(": ");
  if (finding.origin.site) text += TextOf(run, finding.origin, chains) + ": ";
  text += finding.message;
  const Place& place = finding.place;
  if (*place.memory)
    text += Format("\n  where: bytes %ld to %ld of %s", place.start, place.end, place.memory);
  if (finding.other.site) text += "\n  earlier: " + TextOf(run, finding.other, chains);
  if (!finding.origin.site) return text;
  const CallChain& chain = chains.at(finding.origin.site);
  for (const SourceLine& line : chain.lines) {
    if (&line != &chain.Authors())
      text += (&line < &chain.Authors() ? "\n  inside: " : "\n  called from: ") + TextOf(line);
  }
  return text;
}

std::string Quoted(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    if (letter == '"' || letter == '\\' || letter < ' ') {
      quoted += Format("\\u%04x", letter);
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

template <class Items, class Convert>
std::string JsonList(const Items& items, Convert convert) {
  std::string json;
  for (const auto& item : items) json += (json.empty() ? "" : ",") + convert(item);
  return "[" + json + "]";
}

std::string JsonOf(const SourceLine& line) {
  return "[" + Quoted(line.file) + "," + std::to_string(line.line) + "]";
}

std::string JsonOf(const Run& run, const Finding& finding, const Chains& chains) {
  const Origin& origin = finding.origin;
  auto source = [&](const void* site) { return site ? JsonOf(chains.at(site).Authors()) : "null"; };
  auto if_issued = [&](const std::string& text) { return Quoted(origin.site ? text : ""); };
  const auto stack = origin.site ? chains.at(origin.site).lines : std::vector<SourceLine>{};
  return "{\"kind\":" + Quoted(finding.kind) + ",\"message\":" + Quoted(finding.message) +
         ",\"core\":" + if_issued(CoreOf(run, origin)) +
         ",\"pipe\":" + if_issued(NameOf(origin.pipe)) +
         ",\"instruction\":" + Quoted(origin.instruction) + ",\"source\":" + source(origin.site) +
         ",\"earlier\":" + source(finding.other.site) +
         ",\"stack\":" + JsonList(stack, [](const SourceLine& line) { return JsonOf(line); }) +
         ",\"memory\":" + Quoted(finding.place.memory) +
         Format(",\"start\":%ld,\"end\":%ld", finding.place.start, finding.place.end) +
         ",\"report\":" + Quoted(TextOf(run, finding, chains)) + "}";
}

// Spans name their instruction by its place in a table, as a kernel has few and runs them often.
std::string JsonOfTimeline(const Run& run, const std::vector<const Core*>& cores,
                           const npu_sim::Timing& timing) {
  std::map<std::pair<const void*, pipe_t>, size_t> numbers;
  std::vector<Origin> table;
  std::set<const void*> sites;
  const std::string lanes = JsonList(cores, [&](const Core* core) {
    const npu_sim::Span* span = timing.spans[&core->trace - run.traces.data()].data();
    return "[" + Quoted(CoreOf(run, core->origin)) + "," +
           JsonList(core->labels,
                    [&](const Origin& label) {
                      const auto [entry, is_new] =
                          numbers.insert({{label.site, label.pipe}, table.size()});
                      if (is_new) table.push_back(label), sites.insert(label.site);
                      const auto [start, end] = *span++;
                      return Format("[%zu,%ld,%ld]", entry->second, int64_t(start * 1000),
                                    int64_t(end * 1000));
                    }) +
           "]";
  });
  const Chains chains = FindCallChains(sites);
  return "{\"picoseconds\":" + lanes + ",\"instructions\":" +
         JsonList(table,
                  [&](const Origin& label) {
                    return "[" + Quoted(NameOf(label.pipe)) + "," + Quoted(label.instruction) +
                           "," + JsonOf(chains.at(label.site).Authors()) + "]";
                  }) +
         "}";
}

}  // namespace

std::string Describe(const Run& run, const std::vector<Finding>& findings) {
  const Chains chains = FindCallChains(SitesOf(findings));
  std::string text = Format("the simulator's checks stopped kernel %s", run.kernel.name);
  for (const Finding& finding : findings) text += "\n" + TextOf(run, finding, chains);
  return text;
}

std::string ToJson(const Run& run, const std::vector<Finding>& findings,
                   const npu_sim::Timing& timing) {
  std::vector<const Core*> cores;
  uint64_t instructions = 0;
  for (const Block& block : run.blocks) {
    for (const auto& core : block.cores) {
      if (core) cores.push_back(core.get()), instructions += core->instructions;
    }
  }
  const Chains chains = FindCallChains(SitesOf(findings));
  return "{\"name\":" + Quoted(run.kernel.name) +
         Format(",\"picoseconds\":%ld,\"instructions\":%lu", int64_t(timing.duration_ns * 1000),
                instructions) +
         ",\"findings\":" +
         JsonList(findings, [&](const Finding& finding) { return JsonOf(run, finding, chains); }) +
         ",\"timeline\":" + (timing.spans.empty() ? "null" : JsonOfTimeline(run, cores, timing)) +
         "}";
}

}  // namespace AscendSim
