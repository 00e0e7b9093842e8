// A Lua interpreter that runs its one argument as a program.
#include <lua5.4/lauxlib.h>
#include <lua5.4/lualib.h>
#include <stdio.h>

int main(int count, char **arguments) {
  if (count != 2) {
    fputs("usage: lua PROGRAM-TEXT\n", stderr);
    return 2;
  }
  lua_State *state = luaL_newstate();
  luaL_openlibs(state);
  int failed = luaL_dostring(state, arguments[1]);
  if (failed) fprintf(stderr, "%s\n", lua_tostring(state, -1));
  lua_close(state);
  return failed;
}
