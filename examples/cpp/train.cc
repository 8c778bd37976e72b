// Trains a saved step on a PJRT plugin, without Python. It follows docs/reference/format.md, and leaves out the checksums.
//
//   train PLUGIN.so ARTIFACT BATCHES.safetensors OUT.safetensors
//
// BATCHES has each input under its name, with one more axis in front that counts the steps. OUT gets the final state,
// which trainhlo.load_state reads. docs/how-to/your-runtime.md says how to build this.

#include <iostream>

#include "pjrt.h"
#include "safetensors.h"

using nlohmann::json;

struct Element {
  std::string in_safetensors;
  PJRT_Buffer_Type in_pjrt;
  size_t size;
};
const std::map<std::string, Element> kElements = {
    {"bool", {"BOOL", PJRT_Buffer_Type_PRED, 1}},   {"complex64", {"C64", PJRT_Buffer_Type_C64, 8}},
    {"int8", {"I8", PJRT_Buffer_Type_S8, 1}},       {"uint8", {"U8", PJRT_Buffer_Type_U8, 1}},
    {"int16", {"I16", PJRT_Buffer_Type_S16, 2}},    {"uint16", {"U16", PJRT_Buffer_Type_U16, 2}},
    {"int32", {"I32", PJRT_Buffer_Type_S32, 4}},    {"uint32", {"U32", PJRT_Buffer_Type_U32, 4}},
    {"int64", {"I64", PJRT_Buffer_Type_S64, 8}},    {"uint64", {"U64", PJRT_Buffer_Type_U64, 8}},
    {"float16", {"F16", PJRT_Buffer_Type_F16, 2}},  {"bfloat16", {"BF16", PJRT_Buffer_Type_BF16, 2}},
    {"float32", {"F32", PJRT_Buffer_Type_F32, 4}},  {"float64", {"F64", PJRT_Buffer_Type_F64, 8}},
};

// An argument or a result of @main.
struct Spec {
  explicit Spec(const json& entry)
      : name(entry.at("name")), role(entry.at("role")), shape(entry.at("shape")),
        element(kElements.at(entry.at("dtype"))), size(element.size) {
    for (int64_t length : shape) size *= length;
  }
  std::string name, role;
  std::vector<int64_t> shape;
  Element element;
  size_t size;
};

json ReadProgram(const std::string& folder) {
  const json signature = json::parse(ReadFile(folder + "/signature.json"));
  if (signature.at("format_version") == 1) return signature;
  if (signature.at("format_version") != 2) throw std::runtime_error("the artifact's format is newer than this program");
  json program = signature.at("programs").at(0);
  for (const std::string feature : signature.at("features"))
    if (feature == "zeros")
      program["zeros"] = true;
    else if (feature != "checks" && feature != "sketches")
      throw std::runtime_error("the artifact needs '" + feature + "', which this program lacks");
  return program;
}

// Returns the bytes of a tensor that has the spec's type, `steps` times over if that is given.
const char* Find(const Tensors& tensors, const Spec& spec, const std::string& file, int64_t steps = -1) {
  std::vector<int64_t> shape = spec.shape;
  if (steps >= 0) shape.insert(shape.begin(), steps);
  const auto found = tensors.find(spec.name);
  if (found == tensors.end() || found->second.dtype != spec.element.in_safetensors || found->second.shape != shape ||
      found->second.bytes.size() != spec.size * (steps >= 0 ? steps : 1))
    throw std::runtime_error(file + " must have " + spec.name + " as " + spec.element.in_safetensors + json(shape).dump());
  return found->second.bytes.data();
}

template <typename Number>
Number As(const std::string& bytes) {
  Number number;
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

// Returns an artifact's text with its control characters escaped, so that it cannot steer the terminal.
std::string Printable(const std::string& text) {
  const std::string quoted = json(text).dump(-1, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

void Train(const std::string& plugin, const std::string& folder, const std::string& data, const std::string& out) {
  const json program = ReadProgram(folder);
  const std::vector<Spec> arguments(program.at("arguments").begin(), program.at("arguments").end());
  const std::vector<Spec> results(program.at("results").begin(), program.at("results").end());
  Tensors state = ReadTensors(folder + "/state.safetensors");
  const Tensors batches = ReadTensors(data);
  if (batches.empty() || batches.begin()->second.shape.empty())
    throw std::runtime_error(data + " needs tensors whose first axis counts the steps");
  const int64_t steps = batches.begin()->second.shape[0];

  Device device(plugin);
  PJRT_LoadedExecutable* executable = device.Compile(ReadFile(folder + "/module.mlirbc"));
  std::vector<PJRT_Buffer*> buffers;  // the state, which stays on the device
  for (const Spec& spec : arguments)
    if (spec.role == "state") {
      // With the feature "zeros", the file leaves out what starts as zeros.
      if (!state.count(spec.name) && program.value("zeros", false))
        state[spec.name] = {spec.element.in_safetensors, spec.shape, std::string(spec.size, 0)};
      buffers.push_back(device.Upload(Find(state, spec, "the state"), spec.element.in_pjrt, spec.shape));
    }
  const size_t count = buffers.size();

  for (int64_t step = 0; step < steps; ++step) {
    for (const Spec& spec : arguments)
      if (spec.role == "input")
        buffers.push_back(
            device.Upload(Find(batches, spec, data, steps) + step * spec.size, spec.element.in_pjrt, spec.shape));
    buffers = device.Run(executable, buffers, results.size());

    const int32_t failed = results.back().role == "check" ? As<int32_t>(device.Download(buffers.back(), 0, 4)) : 0;
    std::cout << "step " << step + 1 << ":";
    if (failed) std::cout << " skipped: " << Printable(program.at("checks").at(failed - 1));
    for (size_t i = count; i < results.size(); ++i) {
      if (!failed && results[i].shape.empty() && results[i].element.in_safetensors == "F32")
        std::cout << " " << Printable(results[i].name) << " " << As<float>(device.Download(buffers[i], 0, 4));
      device.Free(buffers[i]);
    }
    std::cout << "\n";
    buffers.resize(count);
  }

  for (size_t i = 0; i < count; ++i)
    state[results[i].name].bytes = device.Download(buffers[i], results[i].shape.size(), results[i].size);
  WriteTensors(out, state);
}

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw std::runtime_error("give PLUGIN.so ARTIFACT BATCHES.safetensors OUT.safetensors");
    Train(argv[1], argv[2], argv[3], argv[4]);
  } catch (const std::exception& error) {
    std::cerr << "train: " << Printable(error.what()) << "\n";
    return 1;
  }
}
