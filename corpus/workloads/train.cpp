// What clang compiles while libLLVM is profiled. The templates make it large.
#include <iostream>
#include <map>
#include <regex>
#include <string>
#include <vector>

int main(int count, char **arguments) {
  const std::regex word("[a-z]+[0-9]?");
  std::map<std::string, std::vector<int>> positions;
  for (int i = 1; i < count; i++)
    if (std::regex_match(arguments[i], word)) positions[arguments[i]].push_back(i);
  std::cout << positions.size() << '\n';
}
