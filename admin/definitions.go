package admin

import (
	"encoding/json"
	"fmt"
	"maps"
	"mime"
	"slices"
	"strings"

	"github.com/warren/warren"
	"github.com/warren/warren/definitions"
	"github.com/warren/warren/internal/xargs"
)

func (r *request) definitionsConfig() definitions.Config {
	if r.vhost != nil {
		return definitions.Config{Vhost: r.vhost.Name()}
	}
	return definitions.Config{Users: r.Users}
}

func (r *request) exportDefinitions() (any, error) {
	data, _, err := definitions.Export(r.broker, r.definitionsConfig())
	return json.RawMessage(data), err
}

// loadDefinitions takes the file as the body, or as the part "file" of a form.
func (r *request) loadDefinitions() (any, error) {
	read := r.read
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind == "multipart/form-data" {
		read = r.readFile
	}
	data, err := read(definitions.MaxSize)
	if err != nil {
		return nil, err
	}
	notes, err := r.load(data)
	if len(notes) == 0 {
		return done, err
	}
	return object{"notes": notes}, err
}

func (r *request) load(data []byte) ([]string, error) {
	f, err := definitions.Parse(data)
	if err != nil {
		return nil, err
	}
	notes, err := f.Load(r.Context(), r.broker, r.definitionsConfig())
	return each(notes, definitions.Note.String), err
}

// loadEntry takes the body as one entry of a definitions file, so that both are read by the same rules.
func (r *request) loadEntry(section string, identity object) error {
	var entry table
	if err := r.decode(&entry, maxBody); err != nil {
		return err
	}
	all := object{}
	maps.Copy(all, entry)
	maps.Copy(all, identity)
	data, err := json.Marshal(object{section: []object{all}})
	if err != nil {
		return err
	}
	notes, err := r.load(data)
	for _, note := range notes {
		r.w.Header().Add("Warren-Note", strings.Trim(fmt.Sprintf("%+q", note), `"`))
	}
	return err
}

func policyDefinitions(v *warren.Vhost) map[string]table {
	byName := map[string]table{}
	for _, p := range v.Policies() {
		byName[p.Name] = xargs.DescribePolicy(&p)
	}
	return byName
}

// policies are as a definitions file has them.
func (r *request) policies() ([]table, error) {
	var all []table
	for _, v := range r.vhosts() {
		if len(v.Policies()) == 0 {
			continue
		}
		var file struct{ Policies []table }
		data, _, err := definitions.Export(r.broker, definitions.Config{Vhost: v.Name()})
		if err == nil {
			err = json.Unmarshal(data, &file)
		}
		if err != nil {
			return nil, err
		}
		for _, p := range file.Policies {
			p["vhost"] = v.Name()
			all = append(all, p)
		}
	}
	return all, nil
}

func (r *request) listPolicies() (any, error) {
	all, err := r.policies()
	if err != nil {
		return nil, err
	}
	return list(r, all, func(p table) string { return fmt.Sprint(p["name"]) })
}

func (r *request) getPolicy() (any, error) {
	all, err := r.policies()
	if err != nil {
		return nil, err
	}
	return find(all, func(p table) bool { return p["name"] == r.path["name"] })
}

func (r *request) hasPolicy() bool {
	return slices.ContainsFunc(r.vhost.Policies(), func(p warren.Policy) bool { return p.Name == r.path["name"] })
}

func (r *request) putPolicy() (any, error) {
	answer := stored(r.hasPolicy())
	return answer, r.loadEntry("policies", object{"name": r.path["name"], "vhost": r.vhost.Name()})
}

func (r *request) deletePolicy() (any, error) {
	if !r.hasPolicy() {
		return nil, errNotFound
	}
	return done, r.vhost.DeletePolicy(r.ctx, r.path["name"])
}
