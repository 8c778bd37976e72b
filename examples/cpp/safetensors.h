// Reads and writes safetensors: a little-endian length, a JSON header, and the tensors' bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Tensor {
  std::string dtype;  // as safetensors names it, such as F32
  std::vector<int64_t> shape;
  std::string bytes;
};
using Tensors = std::map<std::string, Tensor>;

inline std::string ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

inline Tensors ReadTensors(const std::string& path) {
  const std::string file = ReadFile(path);
  const std::runtime_error damaged(path + " is cut short, or is no safetensors file");
  uint64_t length = 0;
  if (file.size() < 8) throw damaged;
  std::memcpy(&length, file.data(), 8);
  if (length > file.size() - 8) throw damaged;
  const auto header = nlohmann::json::parse(file.substr(8, length));
  Tensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const uint64_t begin = entry.at("data_offsets").at(0), end = entry.at("data_offsets").at(1);
    if (begin > end || end > file.size() - 8 - length) throw damaged;
    tensors[name] = {entry.at("dtype"), entry.at("shape"), file.substr(8 + length + begin, end - begin)};
  }
  return tensors;
}

// Writes beside the path first, so that an interrupted run leaves the earlier file whole.
inline void WriteTensors(const std::string& path, const Tensors& tensors) {
  auto header = nlohmann::json::object();
  uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const uint64_t begin = end;
    end += tensor.bytes.size();
    header[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  std::ofstream file(path + ".tmp", std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), 8) << text;
  for (const auto& [name, tensor] : tensors) file << tensor.bytes;
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path);
  std::filesystem::rename(path + ".tmp", path);
}
